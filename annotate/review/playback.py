"""The order and the timing of the frames that the review page plays."""

import time
from collections.abc import Iterator
from itertools import cycle

from annotate.review.session import ReviewSession

MAX_PLAYBACK_RADIUS_FRAMES = 15


def iterate_playback_frames(review: ReviewSession) -> Iterator[int]:
    """Endlessly yield the frames around the current one, at no more than the take's frame rate.

    The loop covers up to a second on either side. No frame is skipped if the consumer is slow.
    """
    frame, fps = review.position.frame, review.take.handle.loaded.fps
    radius = min(max(round(fps), 1), MAX_PLAYBACK_RADIUS_FRAMES)
    for index in cycle(range(max(frame - radius, 0), min(frame + radius + 1, len(review.take)))):
        deadline_s = time.monotonic() + 1 / fps
        yield index
        time.sleep(max(deadline_s - time.monotonic(), 0))
