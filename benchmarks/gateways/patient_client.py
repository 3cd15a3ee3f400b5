"""The recorder's client, which also gives up after a silence and reads Triton's streams. Same usage."""

import asyncio
import runpy
import time

import exchange
import h2.errors


class Exchange(exchange.Exchange):
    timer = None

    def write(self, transport, data):
        super().write(transport, data)
        self.connection = transport.get_protocol()
        self.wind_up()

    def wind_up(self):
        if self.timer:
            self.timer.cancel()
        self.timer = asyncio.get_running_loop().call_later(self.spec["patience_s"], self.give_up)

    def give_up(self):
        if self.done.is_set():
            return
        self.finish(time.time_ns(), "cut_off" if self.outputs else "timeout")
        [stream] = [number for number, own in self.connection.exchanges.items() if own is self]
        if stream:
            self.connection.http.reset_stream(stream, h2.errors.ErrorCodes.CANCEL)
            self.connection.transport.write(self.connection.http.data_to_send())
        else:
            self.connection.close()

    def on_event(self, now, event):
        # Triton has no closing event.
        if "text_output" in event:
            self.saw_last_event, event = True, {"delta": event["text_output"]}
        super().on_event(now, event)
        if self.outputs:
            self.wind_up()

    def finish(self, now, outcome):
        super().finish(now, "timeout" if self.status in (408, 504) else outcome)


exchange.Exchange = Exchange
runpy.run_module("client", run_name="__main__")
