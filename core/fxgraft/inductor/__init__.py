"""Access to Inductor's insides. The names in an ``__all__`` here are public; no more are added."""
