"""`transformers serve` on the installed Strata, for `python -m`.

The server loads its model in a spawned process, which imports the main module again. With this one as that module, the
model's process has Strata's classes too, so no folder's own code runs, and a folder of any age is served.
"""

if __name__ == "__main__":
    import sys

    from transformers.cli.transformers import app  # its `main` would first ask PyPI for a newer version

    app(["serve", *sys.argv[1:]], prog_name="transformers")
