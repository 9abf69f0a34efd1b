"""BabyAI's ids, each with its class and parameters."""

from typing import Any

Named = tuple[str, dict[str, Any]]


def _of(name: str, **parameters: Any) -> Named:
    return name, parameters


_AS_NAMED = (
    "GoToRedBallGrey GoToRedBall GoToObj GoToLocal GoTo GoToRedBlueBall GoToDoor GoToObjDoor Open "
    "OpenRedDoor OpenDoor OpenTwoDoors Pickup UnblockPickup PickupDist PickupAbove PutNextLocal "
    "UnlockLocal KeyInBox UnlockPickup BlockedUnlockPickup UnlockToUnlock ActionObjDoor KeyCorridor"
)
_LOCAL_SIZES = (5, 2), (6, 2), (6, 3), (6, 4), (7, 4), (7, 5), *((8, n) for n in range(2, 8))
_TWO_BY_TWO = {"num_rows": 2, "num_cols": 2}
_IN_REACH = {"locked_room_prob": 0, "unblocking": False}
_GO_TO_SEQ = _IN_REACH | {"action_kinds": ("goto",), "locations": False}
_SYNTH = {"instr_kinds": ("action",), "implicit_unlock": False}
_RED_BLUE = {"first_color": "red", "second_color": "blue"}

BABYAI: dict[str, Named] = {
    **{f"{name}-v0": _of(name) for name in _AS_NAMED.split()},
    "GoToImpUnlock-v1": _of("GoToImpUnlock"),
    "MixedTrainLocal-v0": _of("MixedLocal"),
    "MixedTestLocal-v0": _of("MixedLocal", held_out=True),
    "Unlock-v1": _of("Unlock"),
    "GoToRedBallNoDists-v0": _of("GoToRedBall", num_dists=0),
    "GoToObjS4-v0": _of("GoToObj", room_size=4),
    "GoToObjS6-v1": _of("GoToObj", room_size=6),
    **{
        f"GoToLocalS{s}N{n}-v0": _of("GoToLocal", room_size=s, num_dists=n) for s, n in _LOCAL_SIZES
    },
    "GoToOpen-v0": _of("GoTo", doors_open=True),
    "GoToObjMaze-v0": _of("GoTo", num_dists=1),
    "GoToObjMazeOpen-v0": _of("GoTo", num_dists=1, doors_open=True),
    "GoToObjMazeS4R2-v0": _of("GoTo", num_dists=1, room_size=4, **_TWO_BY_TWO),
    **{f"GoToObjMazeS{s}-v0": _of("GoTo", num_dists=1, room_size=s) for s in (4, 5, 6, 7)},
    "GoToSeq-v0": _of("LevelGen", **_GO_TO_SEQ),
    "GoToSeqS5R2-v0": _of("LevelGen", **_GO_TO_SEQ, room_size=5, num_dists=4, **_TWO_BY_TWO),
    "OpenDoorDebug-v0": _of("OpenDoor", debug=True),
    "OpenDoorColor-v0": _of("OpenDoor", select_by="color"),
    "OpenDoorLoc-v0": _of("OpenDoor", select_by="loc"),
    "OpenRedBlueDoors-v0": _of("OpenTwoDoors", **_RED_BLUE),
    "OpenRedBlueDoorsDebug-v0": _of("OpenTwoDoors", **_RED_BLUE, strict=True),
    **{f"OpenDoorsOrderN{n}-v0": _of("OpenDoorsOrder", num_doors=n) for n in (2, 4)},
    **{
        f"OpenDoorsOrderN{n}Debug-v1": _of("OpenDoorsOrder", num_doors=n, debug=True)
        for n in (2, 4)
    },
    "PickupLoc-v0": _of(
        "LevelGen",
        **_IN_REACH,
        action_kinds=("pickup",),
        instr_kinds=("action",),
        num_rows=1,
        num_cols=1,
        num_dists=8,
    ),
    "PickupDistDebug-v0": _of("PickupDist", debug=True),
    **{
        f"PutNextLocalS{s}N{s - 2}-v0": _of("PutNextLocal", room_size=s, num_objs=s - 2)
        for s in (5, 6)
    },
    **{
        f"PutNextS{s}N{n}-v0": _of("PutNext", room_size=s, objs_per_room=n)
        for s, n in ((4, 1), (5, 1), (5, 2), (6, 3), (7, 4))
    },
    **{
        f"PutNextS{s}N{s - 3}Carrying-v1": _of(
            "PutNext", room_size=s, objs_per_room=s - 3, start_carrying=True
        )
        for s in (5, 6, 7)
    },
    "UnlockLocalDist-v0": _of("UnlockLocal", distractors=True),
    "UnlockPickupDist-v0": _of("UnlockPickup", distractors=True),
    "UnlockPickup-v1": _of("UnlockPickupV1"),
    "UnlockPickupDist-v1": _of("UnlockPickupV1", distractors=True),
    **{f"FindObjS{s}-v0": _of("FindObj", room_size=s) for s in (5, 6, 7)},
    **{
        f"KeyCorridorS{s}R{rows}-v0": _of("KeyCorridor", room_size=s, num_rows=rows)
        for s, rows in ((3, 1), (3, 2), (3, 3), (4, 3), (5, 3), (6, 3))
    },
    **{f"OneRoomS{s}-v0": _of("OneBall", room_size=s) for s in (8, 12, 16, 20)},
    **{
        f"MoveTwoAcrossS{s}N{n}-v0": _of("MoveTwoAcross", room_size=s, objs_per_room=n)
        for s, n in ((5, 2), (8, 9))
    },
    "Synth-v0": _of("LevelGen", **_SYNTH, locations=False),
    "SynthS5R2-v0": _of("LevelGen", **_SYNTH, locations=False, room_size=5, num_rows=2),
    "SynthS5R2-v1": _of(
        "LevelGen", **_SYNTH, **_TWO_BY_TWO, locations=False, room_size=5, num_dists=7
    ),
    "SynthLoc-v0": _of("LevelGen", **_SYNTH),
    "SynthSeq-v0": _of("LevelGen", implicit_unlock=False),
    "MiniBossLevel-v0": _of(
        "LevelGen", **_TWO_BY_TWO, room_size=5, num_dists=7, locked_room_prob=0.25
    ),
    "BossLevel-v0": _of("LevelGen"),
    "BossLevelNoUnlock-v0": _of("LevelGen", locked_room_prob=0, implicit_unlock=False),
}
