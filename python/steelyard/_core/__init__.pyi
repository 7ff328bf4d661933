from . import closure as closure
from . import histograms as histograms
from . import least_squares as least_squares
from . import model as model
from . import products as products
from . import runtime as runtime
from . import training as training
from . import weights as weights
