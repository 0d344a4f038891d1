from reloom.config.trax_files import axial_length, modernise  # noqa: F401
