from .channels import statistics as statistics
from .page import write_report as write_report
