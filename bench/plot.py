"""Draws batched_bench.py's decode speeds against the batch size."""

LINES = [
    ("limit_tg", "memory limit", {"color": "0.55", "linestyle": "--"}),
    ("speed_tg", "cudarun", {"color": "#1a7f37", "marker": "o"}),
    ("peer_speed_tg", "llama.cpp", {"color": "#b35900", "marker": "s"}),
]


def label_speed_axes(axes, sizes):
    """Plain numbers on logarithmic axes: these batch sizes, and speeds at 1 and 3 times each power of ten."""
    axes.set_xticks(sizes, map(str, sizes))
    axes.xaxis.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:,.0f}" if str(int(value))[0] == "3" else "")
    axes.set_ylabel("tokens a second")
    axes.grid(alpha=0.25)


def draw(results, path):
    from matplotlib.figure import Figure

    first = results[0]
    same_work = [row for row in results if all(row[key] == first[key] for key in ("pp", "tg", "sequences"))]
    rows = sorted(same_work, key=lambda row: row["pl"])
    sizes = [row["pl"] for row in rows]
    labelled = [size for size, below in zip(sizes, [0, *sizes], strict=False) if size > 1.2 * below]
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for key, label, style in LINES:
        if key in first:
            axes.loglog(sizes, [row[key] for row in rows], label=label, markersize=5, **style)
    for row in rows:
        if "ratio_tg" in row and row["pl"] in labelled:
            point, place = (row["pl"], row["speed_tg"]), {"xytext": (3, -14), "textcoords": "offset points"}
            axes.annotate(f"{row['ratio_tg']:.1f}x", point, color="#1a7f37", fontsize=9, **place)
    label_speed_axes(axes, labelled)
    axes.set_xlabel(f"B ({first['sequences']} sequences)")
    axes.set_title(f"Decode after {first['pp']:,} prompt tokens, {first['device']}")
    axes.legend()
    figure.savefig(path, dpi=130)
