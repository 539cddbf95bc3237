name: dask
address: null # A scheduler, as in tcp://HOST:8786. By default a local cluster is started.
workers: null # The number of workers in a local cluster. By default, one for each core.
