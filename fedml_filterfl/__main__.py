"""``python -m fedml_filterfl`` is the ``filterfl`` command."""

from fedml_filterfl.cli import main

if __name__ == "__main__":
    main()
