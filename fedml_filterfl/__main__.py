"""``python -m fedml_filterfl`` is the ``filterfl`` command."""

from fedml_filterfl.commands.main import main

if __name__ == "__main__":
    main()
