"""Studies: experiments from the papers, which add a section to a run's report."""
