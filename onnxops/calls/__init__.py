"""The parts of a `Model` that no user imports: which path a call takes, `out=`, made-up inputs and reports."""
