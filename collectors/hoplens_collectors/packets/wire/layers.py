"""What comes next in a frame. Each decoder reads one header and returns one of these.

A layer that has an EtherType goes by it. An IP protocol is IP_PROTOCOL plus its number.
"""

from typing import Final

DONE: Final = 0
"""A whole TCP or UDP header was read."""
UNINTERESTING: Final = 1
MALFORMED: Final = 2
ANY_IP: Final = 3
PPP: Final = 4
ERSPAN_I: Final = 5
FIRST_ETHERTYPE: Final = 0x0600

IPV4: Final = 0x0800
ERSPAN_III: Final = 0x22EB
ETHERNET: Final = 0x6558
IPV6: Final = 0x86DD
MAC_CONTROL: Final = 0x8808
MPLS: Final = 0x8847
ERSPAN_II: Final = 0x88BE

IP_PROTOCOL: Final = 0x10000
