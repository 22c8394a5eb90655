//! The macro that defines each query method once, for the trait and for every handle.

/// Defines the trait `QueryMethods`, and an inherent method of each name on every handle.
/// `Db` gets a method's whole documentation, and the others its first line.
///
/// A `streaming` method returns a value that keeps the lease `'l`, which a `Db` does not borrow.
macro_rules! query_methods {
    (
        calls {$(
            #[doc = $summary:literal]
            $(#[doc = $doc:literal])*
            fn $name:ident $([$($generics:tt)*])? (&mut $this:ident $(, $arg:ident: $type:ty)* $(,)?) -> $output:ty $body:block
        )*}
        streaming {$(
            #[doc = $stream_summary:literal]
            $(#[doc = $stream_doc:literal])*
            fn $stream_name:ident $([$row:ident: $bound:path])? -> $rows:ident = $start:path;
        )*}
    ) => {
        /// The methods of [`Executor`]. A bound on `Executor` provides them, but importing it does
        /// not bring them into scope, where they would hide `Db`'s `&self` methods on an `Arc<Db>`.
        pub trait QueryMethods: LeaseSource {
            $(
                #[doc = $summary]
                #[track_caller]
                fn $name $(<$($generics)*>)? (&mut $this $(, $arg: $type)*) -> $output $body
            )*
            $(
                #[doc = $stream_summary]
                #[track_caller]
                fn $stream_name $(<$row: $bound>)? (&mut self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<$rows<'_ $(, $row)?>> {
                    $start(acquire_for(self, Subject::Sql(sql))?, sql, params)
                }
            )*
        }

        /// # Queries
        impl Db {
            $(
                #[doc = $summary]
                $(#[doc = $doc])*
                #[track_caller]
                pub fn $name $(<$($generics)*>)? (&self $(, $arg: $type)*) -> $output {
                    QueryMethods::$name(&mut &*self $(, $arg)*)
                }
            )*
            $(
                #[doc = $stream_summary]
                $(#[doc = $stream_doc])*
                #[track_caller]
                pub fn $stream_name $(<$row: $bound>)? (&self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<$rows<'static $(, $row)?>> {
                    $start(LeaseRef::Owned(self.acquire_for(LeaseKind::Call, Subject::Sql(sql))?), sql, params)
                }
            )*
        }

        query_methods!(@on [Conn, Tx<'_>, LeaderLock, AnyExecutor<'_>] {
            $($summary $name [$($($generics)*)?] ($($arg: $type),*) $output;)*
            $($stream_summary $stream_name [$($row: $bound)?] (sql: &str, params: &[&(dyn ToSql + Sync)]) Result<$rows<'_ $(, $row)?>>;)*
        });
    };
    (@on [$($handle:ty),*] $methods:tt) => {
        $(query_methods!(@impl $handle $methods);)*
    };
    (@impl $handle:ty {$($summary:literal $name:ident [$($generics:tt)*] ($($arg:ident: $type:ty),*) $output:ty;)*}) => {
        /// # Queries
        impl $handle {$(
            #[doc = concat!($summary, " See [`Db::", stringify!($name), "`].")]
            #[track_caller]
            pub fn $name<$($generics)*>(&mut self $(, $arg: $type)*) -> $output {
                QueryMethods::$name(self $(, $arg)*)
            }
        )*}
    };
}

pub(super) use query_methods;
