"""Sphinx's settings for the site. The API reference imports the package, which must be built."""

import baracuda_torch

project = html_title = "baracuda_torch"
release = baracuda_torch.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
nitpicky = True
nitpick_ignore_regex = [("py:(class|data|obj)", ".*")]  # Annotations name other packages' types.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
napoleon_use_ivar = True  # Lists fields as it does arguments.
add_module_names = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
