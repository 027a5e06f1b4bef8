"""The search for each architecture's tile shapes."""
