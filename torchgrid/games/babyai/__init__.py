"""BabyAI's tasks."""

from torchgrid.games.babyai.go_to import (
    GoTo,
    GoToDoor,
    GoToImpUnlock,
    GoToLocal,
    GoToObj,
    GoToObjDoor,
    GoToRedBall,
    GoToRedBallGrey,
    GoToRedBlueBall,
)
from torchgrid.games.babyai.opening import Open, OpenDoor, OpenDoorsOrder, OpenRedDoor, OpenTwoDoors
from torchgrid.games.babyai.picking_up import (
    ActionObjDoor,
    FindObj,
    OneBall,
    Pickup,
    PickupAbove,
    PickupDist,
    UnblockPickup,
)
from torchgrid.games.babyai.putting import MoveTwoAcross, PutNext, PutNextLocal
from torchgrid.games.babyai.synthetic import LevelGen
from torchgrid.games.babyai.unlocking import (
    BlockedUnlockPickup,
    KeyCorridor,
    KeyInBox,
    Unlock,
    UnlockLocal,
    UnlockPickup,
    UnlockToUnlock,
)

__all__ = [
    "ActionObjDoor",
    "BlockedUnlockPickup",
    "FindObj",
    "GoTo",
    "GoToDoor",
    "GoToImpUnlock",
    "GoToLocal",
    "GoToObj",
    "GoToObjDoor",
    "GoToRedBall",
    "GoToRedBallGrey",
    "GoToRedBlueBall",
    "KeyCorridor",
    "KeyInBox",
    "LevelGen",
    "MoveTwoAcross",
    "OneBall",
    "Open",
    "OpenDoor",
    "OpenDoorsOrder",
    "OpenRedDoor",
    "OpenTwoDoors",
    "Pickup",
    "PickupAbove",
    "PickupDist",
    "PutNext",
    "PutNextLocal",
    "UnblockPickup",
    "Unlock",
    "UnlockLocal",
    "UnlockPickup",
    "UnlockToUnlock",
]
