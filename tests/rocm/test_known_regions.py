"""The known defects of HIP 7.2 excuse nothing but themselves."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("fault", "case", "text"),
    [
        ("refuses_several_equal_mappings", "ranges", "returned 1"),
        ("refuses_all_of_unequal_mappings", "ranges", "returned 1"),
        ("refuses_with_another_status", "ranges", "returned 999"),
        ("refusal_records_the_access", "ranges", "reading the chunk's edges"),
        ("forbidden_write_lands_in_part", "enforced.copy.write.read_only", "pattern = "),
        ("forbidden_read_gives_other_memory", "enforced.copy.read.no_access", "pattern = "),
        ("aligned_reservation_overlaps", "known.alignment-ignored", "overlaps"),
        ("retain_gives_another_handle", "retain", "was mapped"),
        ("release_of_a_retained_handle_hangs", "known.retain-takes-no-reference", "no answer"),
        ("second_use_of_an_address_hangs", "known.reused-address-forgotten", "no answer"),
        ("release_fails_while_a_range_is_reserved", "card_leaks_while_reserved", "returned 999"),
        ("refused_free_hangs", "known.refused-free-forgets-reservation", "no answer"),
    ],
)
def test_no_entry_excuses_another_fault_in_or_beside_its_region(suite, runtime, fault, case, text):
    suite.environment["GPUCTS_FAULT"] = f"{Path(__file__).with_name('faults_in_regions.py')}:{fault}"
    options = ["--shrink-timeout=0.1", *["--call-timeout=5"] * (text == "no answer")]
    selection = ["--device=rocm:0", f"--driver-library={runtime}", "-k", f"vmm.{case}", "--scale=0.1"]
    suite.gpucts("run", *selection, *options, status=1)
    assert text in suite.results("rocm-0")[f"vmm.{case}"]["message"]
