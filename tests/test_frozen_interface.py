"""All that a release has offered is still offered."""

from support import interface

AFTER_ADDING = "run scripts/interface, and commit what it adds"


def test_nothing_recorded_is_gone_and_nothing_new_is_unrecorded(tmp_path):
    offered, recorded = interface.offered(tmp_path), interface.recorded()
    # A field that was null may have gained a type.
    present = offered | {fact.rpartition(" is ")[0] for fact in offered}
    assert sorted(recorded - present) == [], "programs rely on these"
    assert sorted(offered - recorded) == [], AFTER_ADDING


def test_the_command_reference_is_the_help():
    assert interface.REFERENCE.read_text() == interface.reference(), AFTER_ADDING
