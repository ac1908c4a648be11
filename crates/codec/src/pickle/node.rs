//! Looking around in a pickle that has been read.

use super::{Id, Pickle, Value};

/// One value. Each method answers `None`, or with nothing, for a value of another sort.
#[derive(Clone, Copy)]
pub struct PickleNode<'a> {
    pickle: &'a Pickle<'a>,
    id: Id,
}

impl<'a> Pickle<'a> {
    pub fn top(&'a self) -> PickleNode<'a> {
        PickleNode { pickle: self, id: self.root }
    }

    /// Every value, in no useful order.
    pub(crate) fn nodes(&'a self) -> impl Iterator<Item = PickleNode<'a>> {
        (0..self.values.len() as u32).map(move |id| PickleNode { pickle: self, id: Id(id) })
    }
}

impl<'a> PickleNode<'a> {
    fn value(self) -> &'a Value<'a> {
        self.pickle.get(&self.id)
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    /// A number that is equal for two ways to the same value.
    pub fn identity(self) -> u32 {
        self.id.0
    }

    pub fn text(self) -> Option<&'a str> {
        let Value::Text(text) = self.value() else { return None };
        str::from_utf8(text).ok()
    }

    /// A text that is short enough for a key or a path. Reading a text takes time, and a pickle can
    /// refer to one long text a million times.
    pub fn short_text(self) -> Option<&'a str> {
        const BYTES_MAX: usize = 1024;
        let Value::Text(text) = self.value() else { return None };
        (text.len() <= BYTES_MAX).then(|| self.text())?
    }

    pub fn count(self) -> Option<u64> {
        self.value().count()
    }

    pub fn float(self) -> Option<f64> {
        if let Value::Float(value) = self.value() { Some(*value) } else { None }
    }

    /// A number, a boolean or a text.
    pub fn scalar(self) -> Option<serde_json::Value> {
        match self.value() {
            Value::Int(number) => Some((*number).into()),
            Value::Float(number) => Some((*number).into()),
            Value::Bool(truth) => Some((*truth).into()),
            _ => self.text().map(Into::into),
        }
    }

    /// The name of a class, a function or a constant, without its module.
    pub fn global(self) -> Option<&'a str> {
        let Value::Global(name) = self.value() else { return None };
        str::from_utf8(name).ok()
    }

    /// The items of a list or a tuple.
    pub fn items(self) -> impl ExactSizeIterator<Item = Self> + Clone {
        let items = if let Value::Tuple(items) | Value::List(items) = self.value() {
            &items[..]
        } else {
            &[]
        };
        items.iter().map(move |id| self.at(*id))
    }

    /// A tuple or a list of counts, or a `torch.Size`.
    pub fn counts(self) -> Option<Vec<u64>> {
        let plain =
            if self.class() == Some("Size") { self.arguments()?.items().next()? } else { self };
        let is_sequence = matches!(plain.value(), Value::Tuple(_) | Value::List(_));
        plain.items().map(Self::count).collect::<Option<_>>().filter(|_| is_sequence)
    }

    /// The keys and values of a mapping.
    pub fn entries(self) -> impl Iterator<Item = (Self, Self)> + Clone {
        let entries =
            if let Value::Object { entries, .. } = self.value() { &entries[..] } else { &[] };
        entries.as_chunks().0.iter().map(move |[key, value]| (self.at(*key), self.at(*value)))
    }

    pub fn get(self, key: &str) -> Option<Self> {
        self.entries().find(|(own, _)| own.short_text() == Some(key)).map(|(_, value)| value)
    }

    /// What would have been called to make the value.
    pub fn class(self) -> Option<&'a str> {
        let Value::Object { call: Some([class, _]), .. } = self.value() else { return None };
        self.at(*class).global()
    }

    pub fn arguments(self) -> Option<Self> {
        let Value::Object { call: Some([_, arguments]), .. } = self.value() else { return None };
        Some(self.at(*arguments))
    }

    /// An instance's state: usually a mapping of its attributes.
    pub fn state(self) -> Option<Self> {
        let Value::Object { state, .. } = self.value() else { return None };
        state.map(|id| self.at(id))
    }

    pub fn attribute(self, name: &str) -> Option<Self> {
        self.state()?.get(name)
    }

    /// A persistent id, which names something that is kept outside the pickle.
    pub(crate) fn persistent(self) -> Option<Self> {
        if let Value::Persistent(id) = self.value() { Some(self.at(*id)) } else { None }
    }
}
