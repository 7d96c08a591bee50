project = "kernax"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
napoleon_use_ivar = True
autodoc_typehints = "none"
# Our own base classes hold most of the estimators' methods. scikit-learn documents the rest.
autodoc_default_options = {"members": True, "inherited-members": "BaseEstimator,tuple"}


def setup(app):
    def is_foreign(app, what, name, member, skip, options):
        return skip or not str(getattr(member, "__module__", "kernax")).startswith("kernax")

    app.connect("autodoc-skip-member", is_foreign)
