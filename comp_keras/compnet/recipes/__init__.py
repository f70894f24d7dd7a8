"""The settings of a CompositionalNet: their fields, their checks and the named presets."""
