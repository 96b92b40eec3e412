from .adapters.export import export as export
from .adapters.importing import import_files as import_files
from .adapters.importing.features import import_features as import_features
from .adapters.report import statistics as statistics, write_report as write_report
from .adapters.split import split as split
from .adapters.torch.columns import Classes as Classes
from .adapters.torch.dataset import Dataset as Dataset
from .adapters.torch.loader import Loader as Loader
from .adapters.torch.mixture import Mixture as Mixture
from .adapters.torch.sampler import Sampler as Sampler
from .adapters.torch.tokens import TokenLoader as TokenLoader
from .common.errors import (
    ContractError as ContractError,
    DamageError as DamageError,
    FormatError as FormatError,
    InputError as InputError,
    LabelError as LabelError,
    MissingError as MissingError,
    PrefeatError as PrefeatError,
    RefusedError as RefusedError,
    StaleError as StaleError,
    StorageError as StorageError,
    UsageError as UsageError,
)
from .common.packed import PackedFile as PackedFile
from .processing.build.run import build as build
from .processing.copy import copy as copy
from .processing.inputs import Inputs as Inputs
from .processing.models import (
    ImageTeacher as ImageTeacher,
    LatentTeacher as LatentTeacher,
    ModuleTeacher as ModuleTeacher,
    TextTeacher as TextTeacher,
    VideoLatentTeacher as VideoLatentTeacher,
    VideoTeacher as VideoTeacher,
)
from .processing.repack import repack as repack
from .processing.teacher import Teacher as Teacher
from .processing.verify import verify as verify
from .store import (
    Record as Record,
    Store as Store,
    View as View,
    Writer as Writer,
    create as create,
    open as open,
)
from .store.schema import Field as Field, Ragged as Ragged, Stage as Stage
