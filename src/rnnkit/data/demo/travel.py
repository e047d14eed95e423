"""Synthetic travel requests for the slot-filling demo. Only context tells a destination from a departure city."""

import random

from rnnkit.io.examples import Tagged
from rnnkit.io.schemes import Chunk, Scheme

_CITIES = (
    *("Taipei", "Tokyo", "Seoul", "Paris", "London", "Berlin", "Madrid", "Rome", "Lisbon", "Oslo", "Vienna", "Cairo"),
    *("Nairobi", "Lagos", "Mumbai", "Delhi", "Bangkok", "Hanoi", "Sydney", "Lima", "Boston", "Chicago", "Toronto"),
    *("Denver", "Dublin", "Athens", "Prague", "Shanghai", "Osaka", "Manila", "Istanbul", "Santiago", "Auckland"),
    *("New York", "San Francisco", "Los Angeles", "Hong Kong", "Cape Town", "Buenos Aires", "Kuala Lumpur"),
    *("Mexico City", "Rio de Janeiro", "Tel Aviv", "Addis Ababa"),
)
_SYLLABLES = ("ba", "dor", "en", "fu", "gra", "ka", "lin", "mo", "nes", "po", "ri", "sal", "ton", "va", "wick", "zu")
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_OPENINGS = ("", "", "", "I would like to", "I want to", "we need to", "I have to", "can I", "we plan to", "I will")
_ENDINGS = ("", "", "", "", "please", "if possible", "by train", "with my family", "for work")
_ARRIVALS = ("arrive", "arrive", "arrive in", "arrive at", "reach", "get to", "land in", "be in")
_DEPARTURES = ("leave", "leave", "leave from", "depart", "depart from", "fly out of", "set off from", "start from")

# A word in braces is filled in: a verb from the lists above, or a slot of that name.
_REQUESTS = (
    "{arrive} {destination} on {arrival_date}",
    "{leave} {departure} on {departure_date}",
    "{arrive} {destination}",
    "{leave} {departure}",
    "{leave} {departure} on {departure_date} and {arrive} {destination} on {arrival_date}",
    "{arrive} {destination} on {arrival_date} and {leave} {departure} on {departure_date}",
    "{leave} {departure} for {destination} on {departure_date}",
    "{arrive} {destination} from {departure} on {arrival_date}",
    "fly from {departure} to {destination} on {departure_date}",
    "go to {destination} from {departure}",
    "book a ticket from {departure} to {destination} arriving on {arrival_date}",
    "book a flight to {destination} leaving on {departure_date}",
)


def travel_sentences(count: int, seed: int = 0) -> list[Tagged]:
    """Generate `count` travel requests with BIO tags for destination, departure, arrival_date and departure_date."""
    rng = random.Random(seed)
    return [_sentence(rng) for _ in range(count)]


def _sentence(rng: random.Random) -> Tagged:
    tokens = rng.choice(_OPENINGS).split()
    chunks = []
    for word in rng.choice(_REQUESTS).split():
        name = word.strip("{}")
        if name == word:
            tokens.append(word)
        elif name in ("arrive", "leave"):
            tokens += rng.choice(_ARRIVALS if name == "arrive" else _DEPARTURES).split()
        else:
            filler = (_date(rng) if name.endswith("date") else _city(rng)).split()
            chunks.append(Chunk(len(tokens), len(tokens) + len(filler), name))
            tokens += filler
    tokens += rng.choice(_ENDINGS).split()
    if rng.random() < 0.3:
        tokens[0] = tokens[0].capitalize()
    return Tagged(tokens, Scheme("BIO").tags(chunks, len(tokens)))


def _city(rng: random.Random) -> str:
    """Pick a real city or, sometimes, invent one, so that a model learns to expect names it has not seen."""
    if rng.random() < 0.8:
        return rng.choice(_CITIES)
    return "".join(rng.choices(_SYLLABLES, k=rng.randint(2, 3))).capitalize()


def _date(rng: random.Random) -> str:
    month, day = rng.choice(_MONTHS), rng.randint(1, 28)
    return rng.choice((f"{month} {day}", f"{month} {day}", f"{day} {month}", rng.choice(_WEEKDAYS)))
