from tilewright.dsl.patterns.contraction import EmbeddedContraction as EmbeddedContraction
from tilewright.dsl.patterns.contraction import Prepare as Prepare
