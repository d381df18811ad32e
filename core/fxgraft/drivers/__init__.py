"""The steps in which fxgraft itself asks a hook and applies the answers. They are private."""
