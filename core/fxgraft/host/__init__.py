"""The plugin host. Nothing here is public, save what ``fxgraft`` exports."""
