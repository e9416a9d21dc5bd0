"""An agent sends a tool's image again in every later request, so a refusal would end its session.

Where the model cannot be shown such an image, it reads a note instead.
"""

from msgspec.structs import replace

from worker.protocol.job import MAX_IMAGES, GenerateJob, Image, Message

IMAGE_NOTE = "[The tool returned an image, which cannot be shown to you.]"


def has_tool_images(job: GenerateJob) -> bool:
    return any(message.parts and message.role == "tool" for message in job.messages)


def with_notes(job: GenerateJob, max_images: int = MAX_IMAGES) -> GenerateJob:
    """Keeps the newest of the tools' images that are valid, up to `max_images` with the user's."""
    sent = (part for message in job.messages if message.role != "tool" for part in message.parts)
    room = max_images - sum(isinstance(part, Image) for part in sent)
    messages = []
    for message in reversed(job.messages):
        if message.parts and message.role == "tool":
            parts = list(message.parts)
            for place, part in reversed(list(enumerate(parts))):
                if isinstance(part, Image) and part.is_valid and room > 0:
                    room -= 1
                elif isinstance(part, Image):
                    parts[place] = IMAGE_NOTE
            message = _with_parts(message, parts)
        messages.append(message)
    return replace(job, messages=messages[::-1])


def _with_parts(message: Message, parts: list[str | Image]) -> Message:
    texts = [part for part in parts if isinstance(part, str)]
    return replace(message, content="\n".join(texts), parts=parts if texts != parts else [])
