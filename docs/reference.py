"""MkDocs hooks that make a reference page for each public package, and check that it is whole."""

import dataclasses
import importlib
import inspect
import logging
import pkgutil
import re

import griffe
from mkdocs.structure.files import File

import jaxsample
from jaxsample._core.report.problems import Checked, RowChecked

PACKAGES = sorted(
    f"jaxsample.{module.name}"
    for module in pkgutil.iter_modules(jaxsample.__path__)
    if not module.name.startswith("_")
)
PAGES = {f"reference/{package}.md": package for package in ["jaxsample", *PACKAGES]}


def public_names(package):
    names = importlib.import_module(package).__all__
    return [name for name in names if f"{package}.{name}" not in PACKAGES]


def on_config(config):
    pages = [{package.replace("jaxsample", "js"): path} for path, package in PAGES.items()]
    config.nav.append({"Reference": pages})


def on_files(files, config):
    for path, package in PAGES.items():
        files.append(File.generated(config, path, content=f"::: {package}\n"))


def on_post_page(html, page, config):
    if package := PAGES.get(page.file.src_uri):
        for name in public_names(package):
            if f'id="{package}.{name}"' not in html:
                # A strict build fails on any warning.
                logging.getLogger("mkdocs.hooks").warning(f"{package}.{name} needs a docstring.")


class Corrections(griffe.Extension):
    """What Griffe, which reads the source for mkdocstrings, would get wrong."""

    def on_instance(self, *, obj, **kwargs):
        if not obj.docstring:
            return
        # Markdown would take a doctest for a quotation.
        text = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
        # Griffe would take the second name in "lower, upper:" for the type of the first.
        obj.docstring.value = re.sub(
            r"(?m)^    \w+(, \w+)+:", lambda names: names[0].replace(", ", ",\xa0"), text
        )

    def on_class_members(self, *, cls, **kwargs):
        """Add each `Struct`'s constructor: its source does not show that it is a dataclass."""
        actual = getattr(importlib.import_module(cls.module.path), cls.name, None)
        # Users do not build results, whose fields are partly private.
        if not dataclasses.is_dataclass(actual) or issubclass(actual, Checked | RowChecked):
            return
        made = {
            field.name: f"{field.default_factory.__name__}()"
            for field in dataclasses.fields(actual)
            if callable(field.default_factory)
        }
        parameters = [
            griffe.Parameter(
                p.name,
                kind=griffe.ParameterKind[p.kind.name.lower()],
                default=None if p.default is p.empty else made.get(p.name, repr(p.default)),
            )
            for p in inspect.signature(actual.__init__).parameters.values()
        ]
        cls.set_member(
            "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        )
