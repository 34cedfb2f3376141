"""Rules about the package's imports that the layer contract in pyproject.toml cannot express."""

import graphlib

import grimp
import pytest


def find_cycle(package):
    """A list of modules that import each other, counting imports in functions and for typing."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports[package] = set()  # the root names its lazy exports only for type checkers
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_no_modules_import_each_other():
    cycle = find_cycle("ngnd")
    assert cycle is None, " imports ".join(cycle)


@pytest.mark.parametrize("block", ["if TYPE_CHECKING:", "def later():"])
def test_a_cycle_through_a_deferred_import_is_found(block, tmp_path, monkeypatch):
    (tmp_path / "sample").mkdir()
    (tmp_path / "sample/__init__.py").touch()
    (tmp_path / "sample/one.py").write_text("import sample.two\n")
    (tmp_path / "sample/two.py").write_text(f"{block}\n    import sample.one\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_cycle("sample")) == {"sample.one", "sample.two"}
