//! A `tracing-subscriber` layer that keeps each span after it has closed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

#[derive(Debug, Default)]
pub struct ClosedSpan {
    /// The names from the root to this span, joined by ` > `. `otel.name` replaces a name.
    pub path: String,
    fields: BTreeMap<&'static str, String>,
}

impl ClosedSpan {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }
}

impl Visit for ClosedSpan {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

struct Recorder(Arc<Mutex<Vec<ClosedSpan>>>);

impl Layer<Registry> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let (span, mut record) = (context.span(id).unwrap(), ClosedSpan::default());
        attributes.record(&mut record);
        let name = record.get("otel.name").unwrap_or(span.name());
        record.path = match span.parent() {
            Some(parent) => {
                format!("{} > {name}", parent.extensions().get::<ClosedSpan>().unwrap().path)
            }
            None => name.to_owned(),
        };
        span.extensions_mut().insert(record);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, Registry>) {
        values.record(context.span(id).unwrap().extensions_mut().get_mut::<ClosedSpan>().unwrap());
    }

    fn on_close(&self, id: Id, context: Context<'_, Registry>) {
        self.0.lock().unwrap().extend(context.span(&id).unwrap().extensions_mut().remove());
    }
}

/// Runs `work` under a new subscriber, and returns the spans in the order in which they closed.
pub fn record_spans(work: impl FnOnce(&Dispatch)) -> Vec<ClosedSpan> {
    // While only one subscriber exists, `tracing` lets a thread without it disable a call site.
    static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| NoSubscriber::new().into());
    LazyLock::force(&SECOND_SUBSCRIBER);
    let spans = Arc::default();
    let subscriber = Dispatch::new(Registry::default().with(Recorder(Arc::clone(&spans))));
    dispatcher::with_default(&subscriber, || work(&subscriber));
    std::mem::take(&mut spans.lock().unwrap())
}
