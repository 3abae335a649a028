from dataclasses import dataclass, field


@dataclass(frozen=True)
class Registration:
    handler_class: type
    event_model: type


@dataclass
class Registry:
    entries: dict = field(default_factory=dict)

    def add(self, kind, handler_class, event_model):
        self.entries[kind] = Registration(handler_class, event_model)

    def registered_types(self):
        return sorted(self.entries)

    def lookup(self, kind):
        return self.entries[kind]
