from .calls import address as address, new_decoder as new_decoder
from .fetch import advise as advise, is_cached as is_cached, run as run
from .lookup import cut as cut, distinct as distinct, find_boxes as find_boxes, gather as gather
