"""Build the manual with `sphinx-build -W docs build/manual`."""

from functools import partial

import srmc

project = "srmc"
release = srmc.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"srmc {release}"
html_show_copyright = False
smartquotes = False  # which would turn --data into a dash

myst_heading_anchors = 3
default_role = "literal"  # docstrings use single backticks, as Markdown does
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
napoleon_use_ivar = True


def swap(old, new, app, what, name, obj, options, lines):
    if what == "property":
        lines[:] = [line.replace(old, new) for line in lines]


def skip_tuple_fields(app, what, name, obj, skip, options):
    return skip or str(obj.__doc__).startswith("Alias for field")


def setup(app):
    # Napoleon would take what stands before a property's first colon for its type, so hide colons from it.
    app.connect("autodoc-process-docstring", partial(swap, ":", "<colon>"), priority=100)
    app.connect("autodoc-process-docstring", partial(swap, "<colon>", ":"), priority=900)
    app.connect("autodoc-skip-member", skip_tuple_fields)
