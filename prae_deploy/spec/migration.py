"""The stored format versions, and the migration from each released one to the next."""

from .serialization import Document, Migrations, migrate_document

METADATA_VERSION = 2
TABLE_VERSION = 3


def _migrate_table_2(document: Document) -> Document:
    """Format 3 records `rect`, which no earlier fit had, and an optional `neighbor_count`."""
    if not (origin := document.get("origin")):
        return document
    return document | {"origin": origin | {"settings": origin["settings"] | {"rect": False}}}


# Format 2 added the optional key `context`.
TABLE_MIGRATIONS: Migrations = {1: dict, 2: _migrate_table_2}


def _migrate_metadata_1(document: Document) -> Document:
    """Format 2 gathers the settings, the tables and the merge under the key `spec`.

    The heads and the merge weights of format 1 are only in the graph.
    """
    settings = {"raise_scores": True} | document.pop("settings")
    explicit_options = ["candidate_threshold"] * settings.pop("candidate_threshold_is_fixed")
    # Format 1 does not record who chose a limit, so any value but a default counts as the user's.
    defaults = {"max_detections": [300], "max_candidates": [3840]}
    defaults["max_candidates"] += [512] * (settings["preset"] == "deploy")
    explicit_options += [name for name, values in defaults.items() if settings[name] not in values]
    spec = {
        "settings": settings,
        "num_classes": document.pop("num_classes"),
        "explicit_options": explicit_options,
        "has_format_1_graph": True,
    }
    calibration = document.pop("calibration")
    if calibration and "members" in calibration:
        spec["members"] = [_migrate_member_1(member) for member in calibration["members"]]
        spec["merge"] = _migrate_merge_1(calibration)
    else:
        spec["members"] = [{"head": None, "table": calibration and _migrate_table(calibration)}]
    return document | {"spec": spec}


def _migrate_member_1(member: Document) -> Document:
    view = member["view"]
    # Format 1 lacks the member's input size, which mapping its boxes does not need.
    sizes = {"image_size": view["shared_size"], "input_size": view["size"]}
    return {
        "head": None,
        "table": _migrate_table(member["table"]),
        "name": member["name"],
        "transform": view | sizes,
        "class_map": member["classes"],
        "mean_weight": member["weight"],
    }


def _migrate_merge_1(calibration: Document) -> Document:
    method, iou_threshold = calibration["merge"], calibration["merge_threshold"]
    if iou_threshold is None:
        iou_threshold = 0.65 if method == "weighted" else 0.7
    weighs_boxes = calibration.get("weighs_boxes", False)
    return {
        "node": {
            "method": method,
            "iou_threshold": iou_threshold,
            "weighs_boxes": weighs_boxes,
            "masks_zero_weights": False,
        },
        "weights": [],
        "operating_threshold": calibration["operating_threshold"],
        "fitted_on": calibration.get("fitted_on", {}),
    }


def _migrate_table(table: Document) -> Document:
    return migrate_document(table, TABLE_MIGRATIONS, TABLE_VERSION)


METADATA_MIGRATIONS: Migrations = {1: _migrate_metadata_1}
