"""The machine, launch plans and tile shapes."""
