"""Tables whose values stay in files: Arrow IPC and token files, mapped into memory."""
