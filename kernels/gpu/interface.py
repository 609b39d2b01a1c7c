"""The code in a folder of Strata 0.1.0 looks here under `strata_triton`. With this answer it runs plain torch."""

INTERFACE = 1


def runs_on(device: object) -> bool:
    return False
