"""Sphinx settings. `make docs` builds the site, with warnings as errors."""

import skmeta

project = html_title = "skmeta"
release = skmeta.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
default_role = "py:obj"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 100
smartquotes = False  # Option values in docstrings can then be copied.
