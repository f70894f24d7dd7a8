"""Pictures for people: occlusion maps, parts, viewpoints and curves."""
