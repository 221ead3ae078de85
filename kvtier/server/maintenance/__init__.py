"""An operator's commands and the background jobs that span histories and KV."""
