"""From photos with boxes to what `adapt` and `fit` take: crops, and backgrounds."""
