"""What each XID calls for."""

import pytest

from hoplens_collectors.gpu.xids import xid_event


def action(xid, text=""):
    return xid_event("a", xid, "kernel-log", text=text)["action"]


def test_only_the_catalogs_resets_and_restarts_take_a_gpu_out():
    unfit = {xid for xid in range(1000) if action(xid) in ("reset_gpu", "restart_machine")}
    assert unfit == {46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
    assert [action(xid) for xid in (121, 137, 8, 131, 999)] == [
        *("none", "none", "restart_application", "restart_application", "investigate")
    ]


@pytest.mark.parametrize(
    ("xid", "text", "expected"),
    [
        (154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", "reset_gpu"),
        (154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "restart_machine"),
        (154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", "none"),
        (154, "GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)", "investigate"),
        (144, "SAW_MVB Nonfatal XC0 i0 Link 00 (0x00000001 0x00000008 0x00000000)", "none"),
        (145, "RLW_SRC_TRACK Nonfatal XC1 i0 Link 00 (0x00000007 0x00000004)", "restart_application"),
        (145, "RLW_REMAP Fatal   XC0 i0 Link 02 (0x00000004 0x00000040)", "reset_gpu"),
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x004505c6 0x00000000)", "reset_gpu"),
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 00 (0x026001c6 0x00000000)", "none"),
        (149, "NETIR_INT  Fatal   XC0 i0 Link -1", "reset_gpu"),
    ],
)
def test_nvlink_errors_and_recovery_changes_go_by_their_text(xid, text, expected):
    assert (action(xid, text), action(xid)) == (expected, "investigate")
