"""The papers' own experiments. `docs/fidelity.md` has their commands and tables."""
