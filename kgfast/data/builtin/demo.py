"""The demo graph: generated people, workplaces, cities and countries with simple regularities."""

import random
from itertools import pairwise

_COUNTRIES = {
    ("France", "French"): ("Paris", "Lyon", "Marseille"),
    ("Germany", "German"): ("Berlin", "Munich", "Hamburg"),
    ("Spain", "Spanish"): ("Madrid", "Seville", "Valencia"),
    ("Japan", "Japanese"): ("Tokyo", "Osaka", "Kyoto"),
    ("Brazil", "Portuguese"): ("Recife", "Salvador", "Curitiba"),
    ("Kenya", "Swahili"): ("Nairobi", "Mombasa", "Kisumu"),
}
# Profession: its subject, workplace and tool.
_PROFESSIONS = {
    "doctor": ("medicine", "Hospital", "stethoscope"),
    "astronomer": ("physics", "Observatory", "telescope"),
    "violinist": ("music", "Orchestra", "violin"),
    "chef": ("cookery", "Restaurant", "oven"),
    "judge": ("law", "Court", "gavel"),
}
_PEOPLE_PER_WORKPLACE = 6


def generate_demo_triples() -> list[tuple[str, str, str]]:
    """Returns the same triples on every call. People have names such as "chef 17"."""
    rng = random.Random(0)
    triples = []
    person_count = 0
    for (country, language), cities in _COUNTRIES.items():
        triples.append((country, "official_language", language))
        for city in cities:
            triples.append((city, "city_in", country))
            for profession, (subject, kind, tool) in _PROFESSIONS.items():
                workplace = f"{city} {kind}"
                triples.append((workplace, "located_in", city))
                staff = [
                    f"{profession} {person_count + i + 1}" for i in range(_PEOPLE_PER_WORKPLACE)
                ]
                for senior, junior in pairwise(staff):
                    triples += [(senior, "mentors", junior), (junior, "learns_from", senior)]
                for first, second in zip(staff[:3], staff[3:], strict=True):
                    triples += [(first, "friend_of", second), (second, "friend_of", first)]
                for person in staff:
                    person_count += 1
                    home = city if rng.random() < 0.9 else cities[int(rng.random() * 3)]
                    attributes = {
                        "works_at": workplace,
                        "lives_in": home,
                        "citizen_of": country,
                        "speaks": language,
                        "profession": profession,
                        "studied": subject,
                        "uses": tool,
                    }
                    # A tenth of the triples are omitted, for `predict` to recover.
                    triples += [
                        (person, *pair) for pair in attributes.items() if rng.random() < 0.9
                    ]
    return triples
