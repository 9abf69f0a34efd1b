from torchgrid.trainers.bonuses.new_objects import NewObjects as NewObjects
from torchgrid.trainers.bonuses.visits import FirstVisit as FirstVisit
from torchgrid.trainers.bonuses.visits import RareVisit as RareVisit
