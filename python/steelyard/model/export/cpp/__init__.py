"""Export one kind of ratio as a self-contained C++17 header. See docs/deployment.md."""

import hashlib
import os
import re
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from steelyard.model.export.cpp.ops import ConstantPool, CppFunction, format_number, format_string
from steelyard.model.export.plan import NORMALIZATIONS, Exported, ExportPlan
from steelyard.model.predict import RatioModel

# Keywords, and the names that standard headers declare in the global namespace.
_RESERVED_NAMES = re.compile(
    r"alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char|class|compl|concept|const|consteval|"
    r"constexpr|constinit|continue|decltype|default|delete|do|double|else|enum|explicit|export|extern|false|float|for|"
    r"friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|"
    r"protected|public|register|requires|return|short|signed|sizeof|static|static_assert|struct|switch|template|this|"
    r"thread_local|throw|true|try|typedef|typeid|typename|union|unsigned|using|virtual|void|volatile|while|xor|xor_eq|"
    r"co_(await|return|yield)|(const|dynamic|reinterpret|static)_cast|\w+_t|"
    r"std|main|linux|unix|abs|clock|div|drem|errno|exit|free|index|rand|random|remove|rename|select|signal|system|"
    r"time|NULL|NAN|EOF|"
    r"(a?(sin|cos|tan)h?|exp|log|log2|log10|pow|sqrt|erf|[lt]?gamma|round|floor|ceil|nan|finite|[jy][01n])[fl]?"
)
# The global names of header.hpp.jinja, without their prefix.
_GLOBAL_NAMES = re.compile(
    r"(variation_|replica_)?(ratio|weight|(source_|target_|seen_)?scale)s?|variation_(index|names)"
)


def export_cpp(model: RatioModel, kind: str, path: str | os.PathLike[str], *, replicas: bool = False) -> Exported:
    """Write the capped ratio and its variations as functions that are named after the file.

    `replicas` adds the replicas' ratios.
    """
    plan = ExportPlan(model, kind, "C++")
    namespace = _choose_namespace(Path(path))
    types = ["std::string_view" if feature.is_text else "double" for feature in plan.features]
    signature = ", ".join(f"{cpp_type} {feature.name}" for cpp_type, feature in zip(types, plan.features, strict=True))
    prefix = _choose_prefix(namespace, model)
    usage = [
        f"double {namespace}::ratio({signature})",
        f"{prefix}weight(...) is ratio * scale, for scalars or vectors such as RVec; use it in RDataFrame",
    ]
    pool = ConstantPool()
    functions = {"eval_nominal": CppFunction(plan, plan.graph, pool)}
    group_scales = {}  # for "variation" and "replica", the values of each constant
    if model.variations:
        graph = model.build_graph(kind, variations=tuple(model.variations))
        functions["eval_variations"] = CppFunction(plan, graph, pool)
        scales = [plan.get_scales(variation) for variation in model.variations]
        group_scales["variation"] = {name: [each[name] for each in scales] for name in NORMALIZATIONS}
        usage.append(f"{prefix}variation_weights(...) is an array with that factor for each variation")
        usage += plan.describe_variations()
    if replicas:
        graph = model.build_graph(kind, replicas=True)
        functions["eval_replicas"] = CppFunction(plan, graph, pool, replicas=True)
        group_scales["replica"] = {
            name: model.compute_replica_scales(kind, mode).tolist() for name, mode in NORMALIZATIONS.items()
        }
        usage.append(f"std::array<double, {model.n_replicas}> {namespace}::replica_ratios(...)")

    environment = Environment(loader=PackageLoader(__package__, "."), undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"literal": format_string, "number": format_number}
    max_ratio = plan.spec.max_ratio or np.inf
    render = partial(
        environment.get_template("header.hpp.jinja").render,
        name=namespace,
        prefix=prefix,
        kind=kind,
        features=plan.features,
        parameters=", ".join(f"{cpp_type} x{index}" for index, cpp_type in enumerate(types)),
        arguments=", ".join(f"x{index}" for index in range(len(types))),
        constants=plan.constants,
        group_scales=group_scales,
        variations=model.variations,
        max_ratio=max_ratio,
        max_log_ratio=np.log(max_ratio),
        functions=functions,
        tables=pool.format_definitions(),
    )
    digest = hashlib.sha256(render(digest="").encode()).hexdigest()[:16]
    return plan.write_file(path, f"{render(digest=digest)}\n".encode(), usage)


def _choose_namespace(path: Path) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", path.stem))
    return name if name[:1].isalpha() and not _RESERVED_NAMES.fullmatch(name) else f"ratio_{name}"


def _choose_prefix(namespace: str, model: RatioModel) -> str:
    """Return the prefix of the global names. In an RDataFrame expression, a column hides any other use of its name.

    So the names must differ from the columns that the model reads, and from those that `apply` writes.
    """
    card = model.metadata.card
    expressions = [*model.schema.names, model.prior_column, *card.cuts.values()]
    expressions += [variation.source_weight for variation in model.variations.values()]
    columns = set(re.findall(r"\w+", " ".join(map(str, expressions))))
    columns |= {f"{card.objects}_ratio", f"{card.objects}_weight", *(f"weight_{name}" for name in model.variations)}
    prefix = f"{namespace}_"
    while any(_GLOBAL_NAMES.fullmatch(column.removeprefix(prefix)) for column in columns if column.startswith(prefix)):
        prefix = f"get_{prefix}"
    return prefix
