"""The model of `srmc sample --formula`, which Bambi builds."""

import sys

import numpy as np

from srmc.adapters import from_bambi
from srmc.cli.missing_values import build_missing_error, drop_rows, find_missing_cells
from srmc.cli.model_file import Data, is_text_column
from srmc.data_files.data_arrays import normalize_text
from srmc.errors import InputError
from srmc.targets import Model
from srmc.targets.columns import InvalidColumn
from srmc.validation import require_package

ORDINAL_FAMILIES = "cumulative", "sratio"


def build_formula_model(formulas: list[str], family: str, link: str | None, data: Data, drops_rows: bool) -> Model:
    """Print Bambi's description of the model, with its default priors, and convert it."""
    require_package("bambi")
    import bambi
    import formulae
    import pandas

    formulas = [*map(normalize_text, formulas)]
    try:
        main, *others = map(formulae.model_description, formulas)
        if main.response is None:
            raise InputError('The formula needs a response, as in "y ~ x".')
        response_names = main.response.var_names & data.keys()
        names = main.var_names.union(*(term.var_names for each in others for term in each.terms))
        table = pandas.DataFrame(_select_columns(data, names, drops_rows))
        for name in response_names if family in ORDINAL_FAMILIES else ():
            if is_text_column(np.array(table[name].tolist())):
                raise InputError(f"The text in {name} has no order. Code its levels as increasing integers.")
            table[name] = pandas.Categorical(table[name], ordered=True)
        model = bambi.Model(bambi.Formula(*formulas), table, family=family, link=link)
        converted = from_bambi(model)
    except InputError:
        raise
    except Exception as error:  # A formula can call any function.
        hint = f". The data has {', '.join(map(repr, data))}." if isinstance(error, KeyError) else ""
        raise InputError(f"Bambi cannot build {formulas[0]!r}. {type(error).__name__}: {error}{hint}") from error
    print(model, file=sys.stderr)
    if family == "bernoulli" and len(response_names) == 1:
        (name,), (observed,) = response_names, (converted.observed or {}).values()
        for level in table[name][observed == 1][:1]:
            print(f"The model is of the probability that {name} is {level}.", file=sys.stderr)
    return converted


def _select_columns(data: Data, names: set[str], drops_rows: bool) -> dict[str, np.ndarray]:
    columns = {name: column for name, column in data.items() if name in names}
    if incomplete_names := [name for name, column in columns.items() if find_missing_cells(column).any()]:
        if not drops_rows:
            raise build_missing_error(columns, incomplete_names)
        columns = drop_rows(columns, incomplete_names)
    for column in columns.values():
        if isinstance(column, InvalidColumn):
            column.raise_error()
    return {
        name: np.asarray(column, int if np.asarray(column).dtype == bool else None) for name, column in columns.items()
    }
