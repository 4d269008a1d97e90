"""The family of hierarchical Tucker models."""

from shmbridge.formats.models.compressed import CompressedFamily
from shmbridge.formats.models.family import Chart, Description, Section, in_words, largest
from shmbridge.tensor import HtModel


class HierarchicalTucker(CompressedFamily[HtModel]):
    name, model_type, code, mark = "hierarchical Tucker", HtModel, 2, "leaf_0"

    def size(self, model: HtModel) -> str:
        return f"ranks {', '.join(map(str, model.ranks.values())) or 1}"

    def describe(self, model: HtModel, top: int) -> Description:
        """Each node's rank and error, and for a leaf the largest entries of its first vector."""
        errors = {tuple(node["modes"]): node["error"] for node in model.report["nodes"]} if model.is_ours else {}
        nodes, rows = [], [("node", "rank", "error", "first vector")]
        for node, rank in model.ranks.items():
            modes, error = [model.labels.names[mode] for mode in node], errors.get(node)
            first = largest(model, node[0], 0, top) if len(node) == 1 else []
            nodes.append({"modes": modes, "rank": rank, "error": error, "first_vector": first})
            rows.append((", ".join(modes), str(rank), "" if error is None else f"{error:.3g}", in_words(first)))
        return Description(
            {"error": model.error, "compression": model.compression, "nodes": nodes}, [Section("", rows)]
        )

    def charts(self, model: HtModel) -> list[Chart]:
        nodes = model.report["nodes"] if model.is_ours else []
        lines = {f"modes {node['modes']}": (range(1, node["rank"] + 1), node["singular_values"]) for node in nodes}
        return [Chart("singular values that were kept", "vector", "share of the norm", lines, True)] if lines else []
