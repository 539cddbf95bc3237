"""Only keeps old imports working: see ``torch_lifelong.data`` and ``torch_lifelong.core``."""
