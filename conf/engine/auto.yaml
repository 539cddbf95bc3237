name: auto # Use memory, or arrow if the files hold more than 1 GB when decompressed.
