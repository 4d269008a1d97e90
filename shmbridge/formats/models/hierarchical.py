"""This module has the record of the family of hierarchical Tucker models."""

from shmbridge.formats.models.compressed import CompressedFamily
from shmbridge.formats.models.entries import entries_in_words, largest_entries
from shmbridge.formats.models.family import Chart, Description, Section, Series
from shmbridge.tensor import HtModel


class HtFamily(CompressedFamily[HtModel]):
    """HtFamily is the family of hierarchical Tucker models, which are shown node by node."""

    name = "hierarchical Tucker"
    model_type = HtModel
    code = 2
    marker_array = "leaf_0"

    def size(self, model: HtModel) -> str:
        ranks = ", ".join(map(str, model.ranks.values())) or "1"  # a model of one mode has only its root
        return f"ranks {ranks}"

    def describe(self, model: HtModel, top: int) -> Description:
        """Describe each node by its rank and error, and each leaf also by the largest entries of its first vector."""
        errors = {tuple(node["modes"]): node["error"] for node in model.report["nodes"]} if model.is_ours else {}
        nodes = []
        rows = [("node", "rank", "error", "first vector")]
        for node, rank in model.ranks.items():
            names = [model.labels.names[mode] for mode in node]
            error = errors.get(node)
            first_vector = largest_entries(model, node[0], 0, top) if len(node) == 1 else []
            nodes.append({"modes": names, "rank": rank, "error": error, "first_vector": first_vector})
            error_text = "" if error is None else f"{error:.3g}"
            rows.append((", ".join(names), str(rank), error_text, entries_in_words(first_vector)))
        data = {"error": model.error, "compression": model.compression, "nodes": nodes}
        return Description(data, [Section("", rows)])

    def charts(self, model: HtModel) -> list[Chart]:
        """Return a chart of each node's singular values, if the report has them."""
        nodes = model.report["nodes"] if model.is_ours else []
        if not nodes:
            return []
        lines = {
            f"modes {node['modes']}": Series(range(1, node["rank"] + 1), node["singular_values"]) for node in nodes
        }
        return [Chart("singular values that were kept", "vector", "share of the norm", lines, is_logarithmic=True)]
