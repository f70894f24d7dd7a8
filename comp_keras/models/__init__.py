"""What the models of both papers share: their base class, the data of `fit`, and how they run."""
