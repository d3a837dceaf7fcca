from tests.support import SIMULATED

# These tests plant faults that only the simulator catches, and they import it.
collect_ignore = [] if SIMULATED else ["test_simulator.py"]
