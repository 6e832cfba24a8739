"""This package is `tenure doctor`, which finds out whether this machine keeps Tenure's promises."""
